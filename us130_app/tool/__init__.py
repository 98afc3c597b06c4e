"""The deployable FL-Net tool, and the folder that holds it."""
