#pragma once

namespace misstep::engine {

/// Thrown out of a run that was cut short by the user.
struct Interrupted {};

/// From now on, SIGINT, SIGTERM and SIGHUP only mark the command as interrupted.
void catch_interrupts();

bool interrupted();

/// Turns readable at an interrupt, and stays so. -1 before `catch_interrupts`.
int interrupt_descriptor();

}  // namespace misstep::engine
