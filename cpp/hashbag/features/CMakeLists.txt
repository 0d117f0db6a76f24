target_sources(hashbag PRIVATE)
