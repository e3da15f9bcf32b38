misstep_program(write_schemas tests SOURCES write_schemas.cpp
  LINK misstep_checker misstep_scenario nlohmann_json::nlohmann_json)
