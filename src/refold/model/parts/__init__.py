"""The parts that several families share. One that a single family has lies in its file."""
