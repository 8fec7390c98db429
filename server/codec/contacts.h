// Where workers say that their peers can reach them, beside or in place of the
// addresses that the cluster lists. Each tells the resolver, which tells all.
// Plain values and state without I/O; one thread calls each object.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cluster/spec/address.h"
#include "collectives/base/bytes.h"
#include "server/codec/wire_message.h"

namespace muster::v1 {
class Contacts_Contact;
}  // namespace muster::v1

namespace muster::server {

struct Contact {
  static constexpr int kMostAddresses = 32;

  // What to dial, best first. An address of the dialler's own, `ours`, is left
  // out, since many hosts have the same one on a bridge for containers.
  std::vector<cluster::Address> Candidates(const cluster::Address& listed,
                                           const Contact& ours) const;

  bool operator==(const Contact&) const = default;

  int worker = 0;
  std::vector<cluster::Address> addresses;
  // Whether they take the place of the listed address, and do not follow it.
  bool exclusive = false;
};

void Encode(const Contact& contact, v1::Contacts_Contact& message);
// Nothing if it makes no sense for that many workers.
std::optional<Contact> Decode(const v1::Contacts_Contact& message, int workers);

// From a worker to the resolver, or the other way.
WireMessage EncodeContacts(const std::vector<Contact>& contacts);
// Empty if the message is another, or makes no sense for that many workers.
std::vector<Contact> DecodeContacts(const collectives::Bytes& wire,
                                    int workers);

// The resolver's copy of every worker's contact, and who has been told which.
class ContactBook {
 public:
  explicit ContactBook(int workers) : entries_(workers) {}

  // A worker sends its contact first on each connection, so it is then told of
  // all again.
  void Add(Contact contact);
  // The contacts that the worker has yet to be told of.
  std::vector<Contact> TakeNews(int worker);

 private:
  struct Entry {
    Contact contact;
    int64_t version = 0;  // 0 until the worker has sent one.
    int64_t told = 0;     // The worker knows the versions up to this.
  };

  std::vector<Entry> entries_;
  int64_t version_ = 0;
};

}  // namespace muster::server
