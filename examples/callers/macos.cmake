# macOS on Apple's ARM processors, from any system, with the Clang in PyPI's ziglang. On a Mac, leave this file out.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
find_program(ZIG python-zig REQUIRED)
set(CMAKE_C_COMPILER "${ZIG}" cc -target aarch64-macos)
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target aarch64-macos)
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "")
foreach(language C CXX)
  set(CMAKE_${language}_ARCHIVE_CREATE "<CMAKE_AR> ar --format=darwin rcs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "")
endforeach()
# CMake asks for it, and a static library never needs it.
set(CMAKE_INSTALL_NAME_TOOL install_name_tool CACHE FILEPATH "")
