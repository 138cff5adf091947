# Finds a system library, or stops with the command that installs it.
macro(wrapq_require name debian_packages)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "wrapq needs ${name}. On Debian, run: sudo apt-get install ${debian_packages}")
  endif()
endmacro()
