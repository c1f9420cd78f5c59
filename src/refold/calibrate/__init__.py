"""`--calibrate` and `refold imatrix`: refold's side of a run of the model on some text."""
