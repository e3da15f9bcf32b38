#pragma once

#include <dlfcn.h>

#include <atomic>

// NOLINTBEGIN(bugprone-macro-parentheses)

/// Defines the C library's function `name`. In C++ it is `shadowed_name`, so that it cannot clash with the headers,
/// whose declarations vary with the library's version and the compiler's flags.
#define MISSTEP_REPLACE(Result, name, ...)                                                  \
  extern "C" [[gnu::visibility("default")]] Result shadowed_##name(__VA_ARGS__) asm(#name); \
  Result shadowed_##name(__VA_ARGS__)

/// Gives a replaced function a second name.
#define MISSTEP_ALIAS(alias_name, name)                                                                             \
  extern "C" [[gnu::visibility("default"), gnu::alias(#name)]] decltype(shadowed_##name) shadowed_##alias_name asm( \
      #alias_name)

/// The function that `name` replaces.
#define MISSTEP_NEXT(name)                                                                     \
  [] {                                                                                         \
    static std::atomic<void*> next;                                                            \
    if (next.load(std::memory_order_relaxed) == nullptr) next = dlsym(RTLD_NEXT, #name);       \
    return reinterpret_cast<decltype(&shadowed_##name)>(next.load(std::memory_order_relaxed)); \
  }()

// NOLINTEND(bugprone-macro-parentheses)
