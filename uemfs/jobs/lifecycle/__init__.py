"""Taking a job from its submission to its end, one attempt after another."""
