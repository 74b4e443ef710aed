meshwright_library(control
  SOURCES dialing.cpp endpoint.cpp local_channel.cpp message.cpp message_parts.cpp metrics.cpp secret.cpp
          shared_inputs.cpp tls_channel.cpp worker_link.cpp
  USES ir
  PRIVATE Boost::headers OpenSSL::SSL Threads::Threads)
meshwright_schema(meshwright_control messages)

string(REGEX MATCH "^[0-9]+\\.[0-9]+" torch_release "${TORCH_VERSION}")
set_source_files_properties(message.cpp PROPERTIES COMPILE_DEFINITIONS
                            MESHWRIGHT_BUILD_NAME="Meshwright ${PROJECT_VERSION} for PyTorch ${torch_release}")
# In a unit with others, GCC would take it for a header, and warn of members from its unnamed namespace.
set_source_files_properties(tls_channel.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
