// The numbers that a session has given its calls' sites, so that the text of
// each travels once. Thread-compatible.

#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/limits.h"
#include "muster/call_site.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

// "train.cc:26", or nothing.
inline std::string TextOf(CallSite site) {
  return site.file() == nullptr ? ""
                                : absl::StrCat(site.file(), ":", site.line());
}

class SiteTable {
 public:
  // For a request that is sent next.
  void Describe(CallSite site, v1::Call& request) {
    if (site.file() == nullptr) return;
    if (ids_.size() == collectives::kMaxSiteIds) ids_.clear();
    const auto [entry, is_new] =
        ids_.try_emplace({site.file(), site.line()}, ids_.size() + 1);
    request.set_site_id(entry->second);
    if (is_new) request.mutable_call()->set_site(TextOf(site));
  }

 private:
  absl::flat_hash_map<std::pair<const void*, int>, uint32_t> ids_;
};

}  // namespace muster::client
