cmake_minimum_required(VERSION 3.13)
project(all_reduce C)
find_package(comm 0.1 REQUIRED)

add_executable(shared all_reduce.c)
target_link_libraries(shared comm::comm)
add_executable(static all_reduce.c)
target_link_libraries(static comm::comm_static)
