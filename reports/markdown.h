#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace misstep::reports {

/// Text that stays text in HTML and XML, in an element or between double quotes.
std::string markup_text(std::string_view text, bool keep_newlines = false);

/// Text that stays text on one line of GitHub's Markdown, also in a table's cell.
std::string markdown_text(std::string_view text);

/// The first row holds the headings. The cells are escaped, and padded so that the table reads well as it is.
std::string markdown_table(const std::vector<std::vector<std::string>>& rows);

/// The number of characters in UTF-8 text.
std::size_t columns_of(std::string_view text);
std::string padded(std::string text, std::size_t columns);

}  // namespace misstep::reports
