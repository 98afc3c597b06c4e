"""The choices that the command line's help lists. Imports nothing, so that the help is instant."""

PARTITIONS = {
    "iid": "patients dealt at random",
    "round-robin": "the tutorial's split: row i goes to clinic i mod N",
    "age": "from the youngest patients to the oldest",
    "specialty": "by the admitting physician's specialty",
    "label-skew": "the first clinic has six times as many patients with the outcome as the last",
    "size-skew": "the first clinic is 14 times the size of the last",
}
ATTACKS = {
    "sign-flip": "sends its update or its gradients times -10, or its trees inverted",
    "noise": "sends standard normal noise as its update",
    "little-is-enough": "sends the honest mean less 1.5 standard deviations, as estimated from its own rows",
    "inner-product": "sends the honest clinics' mean update times -0.1",
    "min-max": "sends the honest mean, pushed back as far as the honest clinics lie apart",
    "mimic": "sends a copy of the last honest clinic's update",
    "calibration": "trains honestly, then moves 2% of its rows to the end bins in calibration",
    "label-flip": "trains with all labels flipped",
    "noisy-labels": "trains with a random 25% of its labels flipped",
    "shuffled-labels": "trains with its labels shuffled",
    "missed-events": "records 60% of its events as none",
    "miscalibrated": "has its numeric features scaled and shifted",
    "nan": "sends a NaN",
    "wrong-shape": "sends a tensor of another shape",
    "inflate-samples": "claims 1000 times its rows",
    "inflate-shuffled": "claims 100 times its rows, and trains with its labels shuffled",
    "inflate-hessian": "sends its Hessians times 100",
    "false-loss": "claims a loss that rises in every round",
    "late-start": "is honest for three steps, and then sends its gradients times -10",
    "under-the-test": "invents events in half of its rows, as many as screening lets pass",
}
