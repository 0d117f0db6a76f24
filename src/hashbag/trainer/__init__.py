"""The trainer behind `hashbag train`. It reaches the tables only through hashbag's public API."""
