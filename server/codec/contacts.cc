#include "server/codec/contacts.h"

#include <algorithm>
#include <string>
#include <utility>

#include "muster/v1/resolver.pb.h"

namespace muster::server {

std::vector<cluster::Address> Contact::Candidates(
    const cluster::Address& listed, const Contact& ours) const {
  if (exclusive) return addresses;
  std::vector<cluster::Address> candidates = {listed};
  for (const cluster::Address& address : addresses) {
    const auto same_host = [&address](const cluster::Address& other) {
      return other.host == address.host;
    };
    if (address != listed &&
        std::none_of(ours.addresses.begin(), ours.addresses.end(), same_host)) {
      candidates.push_back(address);
    }
  }
  return candidates;
}

void Encode(const Contact& contact, v1::Contacts_Contact& message) {
  message.set_worker(contact.worker);
  message.set_exclusive(contact.exclusive);
  for (const cluster::Address& address : contact.addresses) {
    message.add_addresses(address.ToString());
  }
}

std::optional<Contact> Decode(const v1::Contacts_Contact& message,
                              int workers) {
  if (message.worker() < 0 || message.worker() >= workers ||
      message.addresses_size() > Contact::kMostAddresses ||
      (message.exclusive() && message.addresses().empty())) {
    return std::nullopt;
  }
  Contact contact{.worker = message.worker(), .exclusive = message.exclusive()};
  for (const std::string& text : message.addresses()) {
    absl::StatusOr<cluster::Address> address = cluster::Address::Parse(text);
    if (!address.ok()) return std::nullopt;
    contact.addresses.push_back(*std::move(address));
  }
  return contact;
}

// A WorkerMessage and a ResolverMessage have this field under the same number.
WireMessage EncodeContacts(const std::vector<Contact>& contacts) {
  v1::ResolverMessage message;
  for (const Contact& contact : contacts)
    Encode(contact, *message.mutable_contacts()->add_contacts());
  return Serialize(message);
}

std::vector<Contact> DecodeContacts(const collectives::Bytes& wire,
                                    int workers) {
  v1::ResolverMessage message;
  if (!Parse(wire, wire.size(), message)) return {};
  std::vector<Contact> contacts;
  for (const v1::Contacts::Contact& in : message.contacts().contacts()) {
    std::optional<Contact> contact = Decode(in, workers);
    if (!contact) return {};
    contacts.push_back(*std::move(contact));
  }
  return contacts;
}

void ContactBook::Add(Contact contact) {
  Entry& entry = entries_[contact.worker];
  entry.told = 0;
  if (entry.version > 0 && entry.contact == contact) return;
  entry.contact = std::move(contact);
  entry.version = ++version_;
}

std::vector<Contact> ContactBook::TakeNews(int worker) {
  std::vector<Contact> news;
  const int64_t told = std::exchange(entries_[worker].told, version_);
  if (told == version_) return news;
  for (const Entry& entry : entries_) {
    if (entry.version > told) news.push_back(entry.contact);
  }
  return news;
}

}  // namespace muster::server
