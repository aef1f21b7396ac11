# Builds each program that jaxtrans has saved in this folder, as a library of the program's name.
#
#   cmake -B build && cmake --build build && ctest --test-dir build && cmake --install build
#
# In a larger project: add_subdirectory(THIS_FOLDER), then target_link_libraries(your_target PRIVATE PROGRAM_NAME).
# The options are at the top of the .cmake files in jaxtrans/.
cmake_minimum_required(VERSION 3.21)
project(jaxtrans_programs LANGUAGES CXX)
enable_testing()

include(jaxtrans/library.cmake)
include(jaxtrans/install.cmake)

string(REGEX REPLACE "[[*?]" "[\\0]" escaped_folder "${PROJECT_SOURCE_DIR}")
file(GLOB programs RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS "${escaped_folder}/programs/*.cmake")
foreach(program IN LISTS programs)
  include("${PROJECT_SOURCE_DIR}/${program}")
endforeach()
list(TRANSFORM programs REPLACE "^programs/(.*)[.]cmake$" "\\1")
_jaxtrans_finish(${programs})
