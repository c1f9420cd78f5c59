"""From a draft to files on disk: the plan, the executor, and the rename that ends a job."""
