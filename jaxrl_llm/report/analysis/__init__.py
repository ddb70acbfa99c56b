"""What a run's rollouts say about its rewards and its prompts."""
