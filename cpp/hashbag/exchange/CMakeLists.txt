target_sources(hashbag PRIVATE client.cpp owner.cpp parcels.cpp placement.cpp route.cpp router.cpp)
