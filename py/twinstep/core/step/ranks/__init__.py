"""What a step adds when it runs on several devices or ranks."""
