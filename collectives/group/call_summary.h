// As much of a call as its title and its site need. A plain value.

#pragma once

#include <cstdint>
#include <string>

#include "collectives/agreement/descriptor.h"
#include "collectives/base/site.h"

namespace muster::collectives {

class CallSummary {
 public:
  CallSummary() = default;
  CallSummary(const Descriptor& descriptor, const Instance& instance)
      : collective_(descriptor.collective),
        axis_(descriptor.axis),
        root_(descriptor.root),
        tag_(descriptor.tag),
        name_(descriptor.name),
        instance_(instance),
        site_(descriptor.site) {}

  Collective collective() const { return collective_; }
  const Site& site() const { return site_; }
  std::string Title() const {
    return collectives::Title({.collective = collective_,
                               .axis = axis_,
                               .name = name_,
                               .root = root_,
                               .tag = tag_},
                              instance_);
  }
  std::string TitleAndSite() const { return Title() + site_.At(); }

 private:
  Collective collective_ = Collective::kUnspecified;
  int axis_ = 0;
  int root_ = 0;
  int64_t tag_ = 0;
  std::string name_;
  Instance instance_;
  Site site_;
};

}  // namespace muster::collectives
