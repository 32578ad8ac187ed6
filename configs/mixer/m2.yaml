# The authors' window forgets too quickly for short runs, and their frequency makes rough filters.
filter_decay: [0.0, 1.0]
filter_frequency: 1.0
