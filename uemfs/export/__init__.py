"""A caller's files as a job gets them: a confined 9P server, and manifests of what is staged."""
