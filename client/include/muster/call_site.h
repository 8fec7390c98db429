// The place in a program where a call is made. Errors, `muster status` and
// traces show it.
//
// Every call takes one as its last argument, which is by default the caller's
// own file and line. A function that wraps calls can pass on its caller's:
//
//   absl::Status Sync(muster::Group& group,
//                     std::source_location site =
//                     std::source_location::current()) {
//     return group.Barrier({}, site);
//   }

#pragma once

namespace muster {

class CallSite {
 public:
  // One that is not known.
  constexpr CallSite() = default;
  // `file` must last as long as the program, as a literal does.
  constexpr CallSite(const char* file, int line) : file_(file), line_(line) {}
  // Of a std::source_location.
  template <typename Location>
  requires requires(Location location) { location.file_name(); }
  // NOLINTNEXTLINE(*-explicit-constructor)
  constexpr CallSite(const Location& location)
      : CallSite(location.file_name(), static_cast<int>(location.line())) {}

  // As std::source_location::current, which Clang lacks before release 15.
  static constexpr CallSite Here(const char* file = __builtin_FILE(),
                                 int line = __builtin_LINE()) {
    return {file, line};
  }

  // Null if it is not known.
  constexpr const char* file() const { return file_; }
  constexpr int line() const { return line_; }

 private:
  const char* file_ = nullptr;
  int line_ = 0;
};

}  // namespace muster
