"""What a method adds to a learner's messages. Its server half has the same file name in `aggregators`."""
