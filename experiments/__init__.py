"""The experiments that `bptt-fit run` knows by name. Each is an ordinary script to copy."""
