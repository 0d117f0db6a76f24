"""hashbag."""
