meshwright_library(client
  SOURCES dispatch/dispatcher.cpp dispatch/holdings.cpp dispatch/journal.cpp dispatch/order.cpp dispatch/pieces.cpp
          dispatch/roster.cpp dispatch/spool.cpp dispatch/ticket.cpp dispatch/uplink.cpp recovery/history.cpp
          recovery/snapshot.cpp session.cpp
  USES control ops settings
  PRIVATE nlohmann_json::nlohmann_json)
