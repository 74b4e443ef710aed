meshwright_library(verbs_probe SOURCES ports.cpp probe.cpp USES control)
target_compile_definitions(meshwright_verbs_probe PRIVATE MESHWRIGHT_HAS_VERBS=$<BOOL:${VERBS_FOUND}>)
set_target_properties(meshwright_verbs_probe PROPERTIES UNITY_BUILD OFF)

if(VERBS_FOUND)
  meshwright_library(verbs
    SOURCES connection.cpp device.cpp memlock.cpp network.cpp peer.cpp survey.cpp transport.cpp
    USES collectives verbs_probe PRIVATE PkgConfig::VERBS)
  set_target_properties(meshwright_verbs PROPERTIES UNITY_BUILD OFF)
  meshwright_module(verbs module.cpp meshwright_verbs)
  meshwright_rpath(meshwright-verbs ${VERBS_LINK_LIBRARIES})
endif()
