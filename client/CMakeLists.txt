meshwright_library(client
  SOURCES dispatch/courier.cpp dispatch/dispatcher.cpp dispatch/holdings.cpp dispatch/journal.cpp dispatch/order.cpp
          dispatch/pieces.cpp dispatch/roster.cpp dispatch/script_times.cpp
          dispatch/spool.cpp dispatch/stored.cpp dispatch/ticket.cpp
          dispatch/uplink.cpp files/checkpoint_writer.cpp files/loader_links.cpp recovery/history.cpp
          recovery/snapshot.cpp session.cpp
  USES files ops settings
  PRIVATE nlohmann_json::nlohmann_json)
