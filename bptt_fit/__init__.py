"""Find a simulation's parameters by backpropagating through it."""
