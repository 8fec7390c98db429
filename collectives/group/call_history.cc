#include "collectives/group/call_history.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::collectives {
namespace {

constexpr size_t kMostColumns = 3;

struct Column {
  const RecentCalls* first = nullptr;
  bool at_fault = false;
  std::vector<int> ranks;
};

// A replica that refuses a call may not have said which one it was.
bool AreOneBranch(const Descriptor& a, const Descriptor& b) {
  if (a.site != b.site && a.site.place() != b.site.place()) return false;
  return !a.refusal.ok() || !b.refusal.ok() ||
         (a.collective == b.collective && a.name == b.name);
}

size_t CountCharacters(const std::string& utf8) {
  return std::count_if(utf8.begin(), utf8.end(),
                       [](char byte) { return (byte & 0xc0) != 0x80; });
}

// The first that is not at fault, then those that are, then the rest.
std::vector<Column> ColumnsOf(const std::vector<RecentCalls>& ranks) {
  std::vector<Column> columns;
  for (const RecentCalls& each : ranks) {
    auto column = std::ranges::find_if(columns, [&](const Column& seen) {
      return seen.first->calls == each.calls;
    });
    if (column == columns.end()) column = columns.insert(column, {&each});
    column->at_fault |= each.at_fault;
    column->ranks.push_back(each.rank);
  }
  std::stable_partition(columns.begin(), columns.end(),
                        [](const Column& column) { return column.at_fault; });
  const auto other = std::ranges::find(columns, false, &Column::at_fault);
  if (other != columns.end()) std::rotate(columns.begin(), other, other + 1);
  return columns;
}

}  // namespace

std::string SideBySide(const std::vector<RecentCalls>& ranks) {
  std::vector<Column> columns = ColumnsOf(ranks);
  columns.resize(std::min(columns.size(), kMostColumns));
  size_t rows = 0;
  for (const Column& column : columns)
    rows = std::max(rows, column.first->calls.size());
  if (columns.size() < 2 || rows < 2) return "";

  std::vector<std::string> lines(1 + rows, "    ");
  for (const Column& column : columns) {
    const std::vector<std::string>& calls = column.first->calls;
    lines.front() += FormatRanks(column.ranks);
    for (size_t i = 0; i < calls.size(); ++i)
      lines[lines.size() - calls.size() + i] += calls[i];
    size_t width = 0;
    for (const std::string& line : lines)
      width = std::max(width, CountCharacters(line) + 3);
    for (std::string& line : lines)
      line.append(width - CountCharacters(line), ' ');
  }
  std::string text = "\n  Their last calls:";
  for (const std::string& line : lines)
    absl::StrAppend(&text, "\n", absl::StripTrailingAsciiWhitespace(line));
  return text;
}

void CallHistory::Add(const Table& table, const Instance& instance) {
  auto& runs = calls_[count_++ % kRecentCalls];
  runs.clear();
  for (int rank = 0; rank < std::ssize(table); ++rank) {
    if (rank == 0 || (table[rank] != table[rank - 1] &&
                      !AreOneBranch(*table[rank], *table[rank - 1]))) {
      runs.push_back({rank, CallSummary(*table[rank], instance)});
    }
  }
}

absl::Status CallHistory::Explain(const absl::Status& error, int size) const {
  std::vector<RecentCalls> ranks(size);
  for (int rank = 0; rank < size; ++rank) ranks[rank].rank = rank;
  for (const int rank : RanksAtFault(error)) ranks[rank].at_fault = true;
  for (int64_t call = std::max<int64_t>(count_ - kRecentCalls, 0);
       call < count_; ++call) {
    const auto& runs = calls_[call % kRecentCalls];
    for (size_t i = 0; i < runs.size(); ++i) {
      const std::string text = runs[i].summary.TitleAndSite();
      const int end = i + 1 < runs.size() ? runs[i + 1].first_rank : size;
      for (int rank = runs[i].first_rank; rank < end; ++rank)
        ranks[rank].calls.push_back(text);
    }
  }
  return Extended(error, SideBySide(ranks));
}

}  // namespace muster::collectives
