target_sources(hashbag PRIVATE
  collection.cpp descriptor.cpp encode.cpp file.cpp format.cpp mapping.cpp pilots.cpp writer.cpp)
