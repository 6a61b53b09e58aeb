# Zig's archiver is a command of the one program.
# `ar` would keep the objects of source files that have since been deleted.
set(CMAKE_C_CREATE_STATIC_LIBRARY "<CMAKE_COMMAND> -E rm -f <TARGET>"
                                  "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
# Zig links what is needed of Windows by itself. CMake would have it build five more
# import libraries.
set(CMAKE_C_STANDARD_LIBRARIES_INIT "")
