"""The rollout ring."""
