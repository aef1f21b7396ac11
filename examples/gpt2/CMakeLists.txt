cmake_minimum_required(VERSION 3.21)
project(gpt2 LANGUAGES CXX)

set(EXPORTED "${PROJECT_SOURCE_DIR}/out" CACHE PATH "The folder that export.py wrote")
add_subdirectory("${EXPORTED}" exported)

add_executable(generate main.cpp)
target_compile_features(generate PRIVATE cxx_std_17)
target_link_libraries(generate PRIVATE prefill decode)
