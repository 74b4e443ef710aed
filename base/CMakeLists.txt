meshwright_library(base
  SOURCES descriptor.cpp event_loop.cpp machine.cpp process.cpp shared_library.cpp state_folder.cpp text.cpp
  PRIVATE Boost::headers Threads::Threads ${CMAKE_DL_LIBS})
