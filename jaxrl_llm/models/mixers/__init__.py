"""The parts of a layer through which tokens see each other."""
