"""Running the calibration text through a model, and summing what each layer is given."""
