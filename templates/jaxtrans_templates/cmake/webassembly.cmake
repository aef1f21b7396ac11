# Under `emcmake cmake`, each program becomes an ES module: NAME.mjs, NAME.wasm, NAME.d.ts and the weights.

option(JAXTRANS_WASM_SIMD "Use WebAssembly's 128-bit vectors" ON)

# A module's memory grows as calls need it. Its stack holds a program's arrays and the runtime's.
set(_jaxtrans_wasm_link_flags -sALLOW_MEMORY_GROWTH=1 -sTOTAL_STACK=8MB)

function(_jaxtrans_add_web_module name has_weights)
  set(folder "${CMAKE_CURRENT_SOURCE_DIR}")
  set(parts "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/runtime.mjs" "${folder}/programs/${name}.mjs")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${parts})
  set(module "")
  foreach(part IN LISTS parts)
    file(READ "${part}" text)
    string(APPEND module "${text}")
  endforeach()
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/${name}.mjs" "${module}")
  # TypeScript looks for the second beside an .mjs file.
  configure_file("${folder}/programs/${name}.d.ts" ${name}.d.ts COPYONLY)
  configure_file("${folder}/programs/${name}.d.ts" ${name}.d.mts COPYONLY)

  string(REGEX MATCH "\n  symbol: \"([A-Za-z0-9_]+)\"" line "${text}")
  set(exports entry message workspace_bytes check_sizes check_weights prepared_bytes prepare)
  list(TRANSFORM exports PREPEND "LINKER:--export-if-defined=${CMAKE_MATCH_1}_")
  add_executable(${name}_wasm "$<TARGET_OBJECTS:${name}>")
  set_target_properties(${name}_wasm PROPERTIES OUTPUT_NAME ${name} SUFFIX .wasm LINKER_LANGUAGE CXX
    RUNTIME_OUTPUT_DIRECTORY "$<1:${CMAKE_CURRENT_BINARY_DIR}>")
  target_link_options(${name}_wasm PRIVATE --no-entry -sSTANDALONE_WASM=1 -sEXPORTED_FUNCTIONS=_aligned_alloc,_free
    ${exports} ${_jaxtrans_wasm_link_flags})
  if(has_weights)
    _jaxtrans_weights_beside(${name}_wasm ${name})
  endif()
endfunction()

# Lets Node.js run an executable that reads files.
function(_jaxtrans_run_under_node target)
  target_link_options(${target} PRIVATE -sNODERAWFS=1 -sWASM_ASYNC_COMPILATION=0 -sEXIT_RUNTIME=1
    ${_jaxtrans_wasm_link_flags})
endfunction()
