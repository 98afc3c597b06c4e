"""The SDK's app and local runner, for both the simulator and the tool."""
