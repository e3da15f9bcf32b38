#include <iostream>
#include <map>
#include <string_view>

#include "loops.h"

int main(int count, char** words) try {
  const std::map<std::string_view, int (*)(bool)> loops{{"loss-scale", examples::train_with_loss_scale},
                                                        {"ranks", examples::train_on_ranks},
                                                        {"memory", examples::train_in_little_memory},
                                                        {"resume", examples::train_and_resume},
                                                        {"early-stop", examples::train_and_stop_early}};
  const bool careless = count == 3 && std::string_view(words[2]) == "--careless";
  if ((count == 2 || careless) && loops.contains(words[1])) return loops.at(words[1])(careless);
  std::cerr << "usage: " << words[0] << " loss-scale|ranks|memory|resume|early-stop [--careless]\n";
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
