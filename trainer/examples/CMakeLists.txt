misstep_program(misstep-train-text bin SOURCES train_text.cpp LINK misstep_trainer fmt::fmt)
