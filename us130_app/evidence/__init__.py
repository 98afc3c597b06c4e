"""From predictions to figures and their intervals. The words and the plots are in `report`."""
