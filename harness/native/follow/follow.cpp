// Keeps misstep in every program that a launcher starts, whatever it has done to the environment.
//
// MISSTEP_FIRST_IN_NAME=ITEMS says that the list NAME, such as LD_PRELOAD, must begin with ITEMS. An environment that
// was made from nothing gets all MISSTEP_ variables back. This runs between vfork and exec, and so allocates nothing.

#include <alloca.h>
#include <sys/types.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "harness/native/interpose.h"

namespace misstep::follow {
namespace {

using Strings = const char* const*;

constexpr std::string_view kOurs = "MISSTEP_";
constexpr std::string_view kFirstIn = "MISSTEP_FIRST_IN_";

// Our variables as the process got them. A copy, since `setproctitle` writes over the originals.
std::array<char, 1 << 15> first_text;
std::array<const char*, 64> first_entries;

bool starts_with(const char* text, std::string_view start) {
  return std::strncmp(text, start.data(), start.size()) == 0;
}

std::size_t count_of(Strings entries) {
  std::size_t count = 0;
  while (entries != nullptr && entries[count] != nullptr) ++count;
  return count;
}

/// The place of the first entry that starts so, or else of the list's end.
std::size_t find(Strings entries, std::string_view start) {
  std::size_t place = 0;
  while (entries != nullptr && entries[place] != nullptr && !starts_with(entries[place], start)) ++place;
  return place;
}

bool has(Strings entries, std::string_view start) { return find(entries, start) < count_of(entries); }

/// With its equals sign.
std::string_view name_in(const char* entry) {
  const std::size_t size = std::strcspn(entry, "=");
  return {entry, entry[size] == '=' ? size + 1 : size};
}

[[gnu::constructor]] void remember_variables() {
  std::size_t used = 0;
  std::size_t kept = 0;
  for (Strings entry = environ; entry != nullptr && *entry != nullptr && kept + 1 < first_entries.size(); ++entry) {
    const std::size_t size = std::strlen(*entry) + 1;
    if (!starts_with(*entry, kOurs) || used + size > first_text.size()) continue;
    first_entries[kept++] = static_cast<char*>(std::memcpy(first_text.data() + used, *entry, size));
    used += size;
  }
}

template <class Start>
int start_followed(Strings environment, Start start) {
  const Strings own = has(environ, kFirstIn) ? environ : first_entries.data();
  std::size_t count = count_of(environment);
  // Each of our variables may be added, and each may bring its list.
  const std::size_t room = (2 * (count + count_of(own))) + 1;
  auto** whole = static_cast<const char**>(alloca(room * sizeof(char*)));
  std::fill_n(std::copy_n(environment, count, whole), room - count, nullptr);
  for (Strings entry = own; !has(environment, kFirstIn) && *entry != nullptr; ++entry) {
    if (starts_with(*entry, kOurs) && !has(whole, name_in(*entry))) whole[count++] = *entry;
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (!starts_with(whole[i], kFirstIn)) continue;
    const char* wanted = whole[i] + kFirstIn.size();
    const char*& list = whole[find(whole, name_in(wanted))];
    if (list != nullptr && starts_with(list, wanted)) continue;
    const char* items = list != nullptr ? list + name_in(wanted).size() : "";
    auto* joined = static_cast<char*>(alloca(std::strlen(wanted) + std::strlen(items) + 2));
    stpcpy(stpcpy(stpcpy(joined, wanted), *items != 0 ? ":" : ""), items);
    list = joined;
  }
  return start(whole);
}

}  // namespace

MISSTEP_REPLACE(int, execve, const char* path, Strings arguments, Strings environment) {
  return start_followed(environment, [&](Strings whole) { return MISSTEP_NEXT(execve)(path, arguments, whole); });
}
MISSTEP_REPLACE(int, execvpe, const char* path, Strings arguments, Strings environment) {
  return start_followed(environment, [&](Strings whole) { return MISSTEP_NEXT(execvpe)(path, arguments, whole); });
}
MISSTEP_REPLACE(int, execv, const char* path, Strings arguments) { return shadowed_execve(path, arguments, environ); }
MISSTEP_REPLACE(int, execvp, const char* path, Strings arguments) { return shadowed_execvpe(path, arguments, environ); }

MISSTEP_REPLACE(int, posix_spawn, pid_t* child, const char* path, void* actions, void* options, Strings arguments,
                Strings environment) {
  return start_followed(environment, [&](Strings whole) {
    return MISSTEP_NEXT(posix_spawn)(child, path, actions, options, arguments, whole);
  });
}
MISSTEP_REPLACE(int, posix_spawnp, pid_t* child, const char* path, void* actions, void* options, Strings arguments,
                Strings environment) {
  return start_followed(environment, [&](Strings whole) {
    return MISSTEP_NEXT(posix_spawnp)(child, path, actions, options, arguments, whole);
  });
}

}  // namespace misstep::follow
