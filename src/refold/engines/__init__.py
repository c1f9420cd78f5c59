"""`diff --run`: each side in the engine that its layout is for, in a process of its own."""
