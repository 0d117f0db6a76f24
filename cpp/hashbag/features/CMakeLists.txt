target_sources(hashbag PRIVATE arrow.cpp cells.cpp clicks.cpp encode.cpp metrics.cpp)
