include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(GTest)

add_executable(kernel_tests linear_test.cpp schedule_test.cpp)
target_link_libraries(kernel_tests PRIVATE int8_cpu GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST)
