#pragma once

// For GoogleTest. It needs no LibTorch and no library of misstep's, only the executable.

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace misstep::probe {

/// Runs misstep with these arguments, and succeeds if it exits with 0. The message holds all that it printed.
/// The executable is the definition MISSTEP_EXECUTABLE, or else `misstep` on the PATH.
inline ::testing::AssertionResult misstep_passes(std::vector<std::string> arguments) {
#ifdef MISSTEP_EXECUTABLE
  arguments.insert(arguments.begin(), MISSTEP_EXECUTABLE);
#else
  arguments.insert(arguments.begin(), "misstep");
#endif
  std::vector<char*> words;
  words.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> log(std::tmpfile(), &std::fclose);
  if (!log) return ::testing::AssertionFailure() << "cannot make a temporary file: " << std::strerror(errno);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(log.get()), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(log.get()), STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return ::testing::AssertionFailure() << "cannot start " << words[0] << ": " << std::strerror(error);
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }

  std::string printed;
  std::fseek(log.get(), 0, SEEK_SET);
  for (int c = 0; (c = std::fgetc(log.get())) != EOF;) printed += static_cast<char>(c);
  return ::testing::AssertionResult(status == 0) << printed;
}

inline ::testing::AssertionResult scenario_passes(const std::string& path) { return misstep_passes({"run", path}); }

/// The standard set of faults, as `misstep test` runs it.
inline ::testing::AssertionResult program_passes(std::vector<std::string> command) {
  command.insert(command.begin(), {"test", "--"});
  return misstep_passes(std::move(command));
}

}  // namespace misstep::probe
