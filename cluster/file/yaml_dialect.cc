#include "cluster/file/yaml_dialect.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

constexpr size_t kNone = absl::string_view::npos;

bool IsOneOf(char c, absl::string_view set) { return set.find(c) != kNone; }

// The "[::1]:2222" with which `text` starts, if it does.
absl::string_view LeadingIpv6Address(absl::string_view text) {
  const size_t close = text.find_first_not_of("0123456789abcdefABCDEF:.", 1);
  if (close == kNone || !absl::StartsWith(text.substr(close), "]:")) return {};
  return text.substr(0, text.find_first_not_of("0123456789", close + 2));
}

// One pass that edits the text in place. It follows only strings,
// comments and brackets, and leaves the grammar to yaml-cpp.
class Rewriter {
 public:
  Rewriter(std::string text, absl::string_view origin)
      : text_(std::move(text)), origin_(origin) {}

  absl::StatusOr<std::string> Run() && {
    while (at_ < text_.size()) {
      MUSTER_RETURN_IF_ERROR(Step());
    }
    if (!open_.empty()) {
      return Where(open_.back().at)
          .Error("the ", Quoted({&open_.back().bracket, 1}),
                 " here is never closed");
    }
    return std::move(text_);
  }

 private:
  struct Opening {
    char bracket;
    size_t at;
  };

  absl::string_view Rest() const {
    return absl::string_view(text_).substr(at_);
  }
  char Previous() const { return at_ == 0 ? '\n' : text_[at_ - 1]; }

  Location Where(size_t at) const {
    const absl::string_view before = absl::string_view(text_).substr(0, at);
    return {origin_, 1 + static_cast<int>(
                             std::count(before.begin(), before.end(), '\n'))};
  }

  void BlankUntil(size_t end) {
    for (; at_ < std::min(end, text_.size()); ++at_) {
      if (text_[at_] != '\n') text_[at_] = ' ';
    }
  }

  // Slashes start comments only in JSON or before it, and not in "grpc://".
  bool AtComment(absl::string_view opener) const {
    if (!absl::StartsWith(Rest(), opener)) return false;
    if (opener == "#") {
      return IsOneOf(Previous(), open_.empty() ? " \n" : " \n,[]{}\"'");
    }
    return (first_ == 0 || first_ == '{') && Previous() != ':';
  }

  absl::Status Step() {
    const char c = text_[at_];
    if (AtComment("#") || AtComment("//")) {
      BlankUntil(text_.find('\n', at_));
    } else if (AtComment("/*")) {
      const size_t end = text_.find("*/", at_ + 2);
      if (end == kNone)
        return Where(at_).Error("the comment here is never closed");
      BlankUntil(end + 2);
    } else if (c == '\n') {
      if (open_.empty()) last_ = '\n';
      tab_in_indent_ = false;
      ++at_;
    } else if (c == ' ' || c == '\t') {
      tab_in_indent_ |= c == '\t' && last_ == '\n';
      BlankUntil(at_ + 1);
    } else {
      if (first_ == 0) first_ = c;
      if (tab_in_indent_ && first_ != '{') {
        return Where(at_).Error(
            "YAML cannot be indented with tabs; use spaces");
      }
      const bool starts_value = IsOneOf(last_, "\n[{(,:-");
      if (starts_value && IsOneOf(c, "&!")) {
        // An anchor or a tag: the value is still to come.
        at_ = text_.find_first_of(" \t\n,[]{}", at_);
        return absl::OkStatus();
      }
      last_ = c;
      if (starts_value && IsOneOf(c, "\"'")) return SkipString();
      MUSTER_RETURN_IF_ERROR(Punctuation(starts_value));
      ++at_;
    }
    return absl::OkStatus();
  }

  // JSON spells an emoji as two escapes, which yaml-cpp refuses, and YAML as
  // one.
  void JoinSurrogates() {
    const absl::string_view pair = Rest().substr(0, 12);
    const auto unit = [pair](size_t at) {
      uint32_t value = 0;
      const bool valid = pair.size() == 12 && pair.substr(at, 2) == "\\u" &&
                         absl::SimpleHexAtoi(pair.substr(at + 2, 4), &value);
      return valid ? value : 0;
    };
    if (unit(0) >> 10 != 0xD800 >> 10 || unit(6) >> 10 != 0xDC00 >> 10) return;
    const uint32_t code_point =
        0x10000 + ((unit(0) & 0x3FF) << 10 | (unit(6) & 0x3FF));
    text_.replace(at_, pair.size(),
                  absl::StrCat("\\U", absl::Hex(code_point, absl::kZeroPad8)));
  }

  absl::Status SkipString() {
    const size_t start = at_++;
    const char quote = text_[start];
    for (; at_ < text_.size(); ++at_) {
      if (quote == '"' && text_[at_] == '\\') {
        JoinSurrogates();
        ++at_;
      } else if (quote == '\'' && absl::StartsWith(Rest(), "''")) {
        ++at_;
      } else if (text_[at_] == quote) {
        ++at_;
        return absl::OkStatus();
      }
    }
    return Where(start).Error("the quote here is never closed");
  }

  absl::Status Punctuation(bool starts_value) {
    const char c = text_[at_];
    if (starts_value &&
        (absl::StartsWith(Rest(), "“") || absl::StartsWith(Rest(), "‘"))) {
      return Where(at_).Error(
          "curly quotes do not quote; use straight ones (\")");
    }
    if (Previous() == '\n' && absl::StartsWith(Rest(), "```")) {
      return Where(at_).Error("holds a Markdown fence (```); remove that line");
    }
    if (c == '[' && (starts_value || !open_.empty())) {
      const absl::string_view address = LeadingIpv6Address(Rest());
      if (!address.empty()) {
        return Where(at_).Error(
            "YAML reads brackets as a list; put the IPv6 address in quotes: ",
            Quoted(address));
      }
    }
    const bool in_tuple = !open_.empty() && open_.back().bracket == '(';
    if (starts_value && (c == '[' || c == '{' || (c == '(' && first_ == '{'))) {
      open_.push_back({c, at_});
      if (c == '(') text_[at_] = '[';
    } else if (!open_.empty() &&
               (c == ']' || c == '}' || (c == ')' && in_tuple))) {
      open_.pop_back();
      if (c == ')') text_[at_] = ']';
    } else if (c == ',' && !open_.empty()) {
      ++commas_;
    }
    // yaml-cpp scans to the end of a bracket before it reports any of it.
    if (open_.size() > kMaxNesting) {
      return Where(at_).Error("is nested more than ", kMaxNesting, " deep");
    }
    if (commas_ > kMaxValues)
      return Where(at_).Error("holds more than ", kMaxValues, " values");
    return absl::OkStatus();
  }

  std::string text_;
  absl::string_view origin_;
  size_t at_ = 0;
  // The first and the latest character outside comments, strings and spaces.
  char first_ = 0;
  char last_ = '\n';
  bool tab_in_indent_ = false;
  std::vector<Opening> open_;
  int commas_ = 0;
};

}  // namespace

absl::StatusOr<std::string> ToPlainYaml(std::string text,
                                        absl::string_view origin) {
  return Rewriter(std::move(text), origin).Run();
}

}  // namespace muster::cluster
