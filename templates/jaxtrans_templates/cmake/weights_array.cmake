# Writes a weights file as a C++ array, for NAME_weights.cpp:  cmake -Dweights=FILE -Doutput=HEADER -P weights_array.cmake

file(SIZE "${weights}" size)
# Programs that share their weights then share the array, and no others do.
file(SHA256 "${weights}" hash)
file(WRITE "${output}.part" "#define JAXTRANS_WEIGHTS_ARRAY jaxtrans_weights_${hash}\n"
  "#define JAXTRANS_WEIGHTS_BYTES ${size}\nalignas(64) inline const uint64_t JAXTRANS_WEIGHTS_ARRAY[] = {\n")
# In pieces, which keeps CMake's time linear. A compiler takes as long for a little-endian word as for a byte.
set(piece 4096)
foreach(offset RANGE 0 ${size} ${piece})
  file(READ "${weights}" digits OFFSET ${offset} LIMIT ${piece} HEX)
  string(LENGTH "${digits}" length)
  math(EXPR missing "(16 - ${length} % 16) % 16")
  string(REPEAT 0 ${missing} zeros)
  string(REGEX REPLACE "(..)(..)(..)(..)(..)(..)(..)(..)" "0x\\8\\7\\6\\5\\4\\3\\2\\1," words "${digits}${zeros}")
  file(APPEND "${output}.part" "${words}\n")
endforeach()
file(APPEND "${output}.part" "};\n")
file(RENAME "${output}.part" "${output}")
