# meshwright_library(NAME SOURCES ... [USES ...] [PRIVATE ...]) adds the static library meshwright_NAME.
# USES lists the other libraries of this project that it may call, and PRIVATE its third-party ones.
function(meshwright_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PRIVATE" ${ARGN})
  list(TRANSFORM ARG_USES PREPEND meshwright_)
  add_library(meshwright_${name} STATIC ${ARG_SOURCES})
  target_include_directories(meshwright_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(meshwright_${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
endfunction()

# Compiles SCHEMA.fbs, from the current folder, into SCHEMA_generated.h for TARGET and its users.
function(meshwright_schema target schema)
  set(folder ${PROJECT_BINARY_DIR}/generated)
  add_custom_command(
    OUTPUT ${folder}/${schema}_generated.h
    COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api -I ${PROJECT_SOURCE_DIR}/ir -o ${folder}
            ${CMAKE_CURRENT_SOURCE_DIR}/${schema}.fbs
    DEPENDS ${schema}.fbs ${PROJECT_SOURCE_DIR}/ir/ir.fbs)
  target_sources(${target} PRIVATE ${folder}/${schema}_generated.h)
  target_include_directories(${target} SYSTEM PUBLIC ${folder} ${FLATBUFFERS_INCLUDE_DIR})
endfunction()

# meshwright_rpath(TARGET LIBRARY...) lets the installed TARGET find those of the libraries that are not the system's.
function(meshwright_rpath target)
  foreach(library ${ARGN})
    cmake_path(GET library PARENT_PATH folder)
    if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
      set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${folder})
    endif()
  endforeach()
endfunction()
