#pragma once

namespace misstep::shadow {

/// Has the kernel send the file shadow every rename that bypasses the C library, from now on and in children too.
/// Rust's `tempfile` crate makes such calls, and safetensors saves with it.
void trap_raw_renames();

/// The system call itself, which is not trapped.
long rename_entry(int from_folder, const char* from, int to_folder, const char* to, unsigned flags);

}  // namespace misstep::shadow
