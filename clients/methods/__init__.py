"""Methods, which have a half at the clinics too. Each of ours has its other half in `aggregators.dense`."""
